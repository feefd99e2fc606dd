// What each kind of upload takes. An option has a label, and perhaps a placeholder and a hint.
// Those that are not listed get theirs from the service's schema.

export const UPLOADS = {
  model: {
    schema: "ModelUpload",
    formats: "A .pt2 or an .onnx, a checkpoint (.pt, .pth, .safetensors), or a Hugging Face folder",
    summary: "Input size, normalisation, classes and more",
    example: 'e.g. {"pretrained": false}',
    options: {
      input_size: ["Input size", "e.g. 3, 224, 224"],
      task: ["Task"],
      mean: ["Mean", "e.g. 0.485, 0.456, 0.406", "Of pixels from 0 to 1."],
      std: ["Std", "e.g. 0.229, 0.224, 0.225"],
      classes: ["Classes", "e.g. cat, dog", "In the order of the outputs: with commas, or one on each line."],
      num_classes: ["Number of classes"],
      resize: ["Resize"],
      crop: ["Crop", "e.g. 0.875"],
      interpolation: ["Interpolation"],
      channel_order: ["Channel order"],
      detections: ["Detector’s outputs"],
      free_size: ["Free height and width"],
      url: ["URL", "https://…", "In place of a file."],
      prompts: ["Prompts", '{"query": "query: ", "document": "passage: "}', "For an embedder. By default its own."],
    },
  },
  dataset: {
    schema: "DatasetUpload",
    formats: "Images with classes, masks or boxes, as a folder, a zip or a tar; an .npz; a table; or texts",
    summary: "Layout, classes, columns and more",
    example: 'e.g. {"label_column": ["x", "y"]}',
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
      source: ["Public dataset", "none", "In place of a file."],
      url: ["URL", "https://…", "In place of a file."],
    },
  },
};

export const inWords = (key) => key[0].toUpperCase() + key.slice(1).replaceAll("_", " ");

export const labelOf = (kind, key) => UPLOADS[kind].options[key]?.[0] ?? inWords(key);
