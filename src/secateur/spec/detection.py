"""How a detector's candidates become detections, in scoring and in the deployment code alike."""

LEAST_SCORE = 0.001
MOST_CANDIDATES = 3000
"""The best of an image, which go into suppression."""
MOST_BOXES = 100
"""What an image keeps, as in COCO."""
SUPPRESSION_IOU = {"yolov5": 0.45, "yolov8": 0.7, "xyxy": 0.45}
"""By layout: the YOLOs' own defaults. The others are trained to propose each object once."""
UNDER_EVERY_CLASS = ("detr_sigmoid",)
"""The layouts whose own rule lets a box count under several classes, and not just its best."""
CONFIDENT = 0.5
"""From this score on, a box is drawn, and stands for a label where there are none."""
