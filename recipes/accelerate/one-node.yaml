# One process a GPU on one machine. Without CUDA the same processes run on the CPU, over gloo.
distributed_type: MULTI_GPU
num_processes: 2       # --num_processes changes it
main_process_port: 0   # any free port
mixed_precision: "no"  # the recipe's model.dtype decides
