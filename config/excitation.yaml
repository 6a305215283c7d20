/**:
  ros__parameters:
    plan: full                # full, or short to try out a set-up.
