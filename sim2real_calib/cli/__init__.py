"""The sim2real-calib command. ``main`` declares the subcommands, and the other modules run them."""
