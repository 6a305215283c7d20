"""A simulated SO-101 behind a simulated servo bus. docs/virtual-arm.md describes it.

``hidden`` says what kind of arm it is, ``port`` runs it in real time on a pseudo-terminal, and
``stepped`` runs it in this process as fast as it can.
"""
