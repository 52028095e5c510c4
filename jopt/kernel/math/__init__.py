"""Mathematical functions as decompositions into the intermediate representation.

They call no library, so they vectorize on a CPU and run on a GPU.
"""
