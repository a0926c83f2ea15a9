"""The evolution of Tangled Program Graphs.

Each step operates on a few integers and depends on the previous one. The code is therefore written as loops
over scalars, which compile into one kernel.
"""
