"""Tangled Program Graphs (Kelly and Heywood, 2017) as arrays, shared by the actor and the strategy."""
