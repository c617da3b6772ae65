# One process a GPU on several machines. Launch on each, with its own --machine_rank and with the
# address of machine 0 as --main_process_ip.
distributed_type: MULTI_GPU
num_machines: 2        # --num_machines changes it
num_processes: 16      # over all machines; --num_processes changes it
main_process_port: 29500
mixed_precision: "no"  # the recipe's model.dtype decides
