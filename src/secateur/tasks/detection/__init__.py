"""Object detection: a model's candidate boxes, their suppression, and COCO's average precision."""
