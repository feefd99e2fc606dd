# secateur run --dataset images --recipe examples/train_from_scratch.yaml
model:
  architecture: convnet:width=16,depth=2,norm=batch
  input_size: [1, 28, 28]
  num_classes: 10
steps:
  - {type: train, epochs: 5}
  - {type: mask, pattern: 2:4}
  - {type: distill, epochs: 1}
seed: 7
