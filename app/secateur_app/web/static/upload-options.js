// What each kind of upload takes. An option has a label, and perhaps a placeholder and a hint.

export const UPLOADS = {
  model: {
    schema: "ModelUpload",
    formats: "A .pt2 or an .onnx, a checkpoint (.pt, .pth, .safetensors), or a Hugging Face folder",
    summary: "Input size, normalisation, classes and more",
    example: 'e.g. {"weights_key": "ema"}',
    options: {
      input_size: ["Input size", "e.g. 3, 224, 224"],
      task: ["Task"],
      mean: ["Mean", "e.g. 0.485, 0.456, 0.406"],
      std: ["Std", "e.g. 0.229, 0.224, 0.225"],
      classes: ["Classes", "e.g. cat, dog", "In the order of the outputs: with commas, or one on each line."],
      num_classes: ["Number of classes"],
      resize: ["Resize"],
      crop: ["Crop", "e.g. 0.875"],
      interpolation: ["Interpolation"],
      channel_order: ["Channel order"],
      detections: ["Detector’s outputs"],
      free_size: ["Free height and width"],
    },
  },
  dataset: {
    schema: "DatasetUpload",
    formats: "Images with classes, masks or boxes, as a folder, a zip or a tar; an .npz; or a table",
    summary: "Layout, classes, columns and more",
    example: 'e.g. {"mask_values": [0, 255]}',
    options: {
      layout: ["Layout"],
      test_share: ["Share to test on", "e.g. 0.2"],
      classes: ["Classes", "e.g. cat, dog", "Names for labels that are numbers, from 0 up."],
      label_column: ["Label column"],
      text_columns: ["Text columns"],
      encoding: ["Encoding", "e.g. utf-8"],
      decimal: ["Decimal mark"],
      pixel_max: ["Value of white", "e.g. 255", "For images that are arrays of floats."],
      ignore_label: ["Label to ignore", "e.g. 255, or -1"],
    },
  },
};
