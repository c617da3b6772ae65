# One process, on a GPU if there is one and otherwise on the CPU.
distributed_type: "NO"
num_processes: 1
mixed_precision: "no"  # the recipe's model.dtype decides
