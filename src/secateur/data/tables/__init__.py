"""The one reader of tables, for the labels of images and for texts."""
