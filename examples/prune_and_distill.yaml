# secateur run --model net.pt2 --dataset images --recipe examples/prune_and_distill.yaml
name: A quarter of the compute, in int8
steps:
  - type: prune
    budget: {macs: 0.25}
    align: 8
  - type: distill
    epochs: 2
    lr: 1e-3
  - type: quantize
