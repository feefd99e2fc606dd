"""Installs the methods of `Model` that this package implements. It lies above the class."""

from secateur.model.module import Model
from secateur.native.hub_folder import save_pretrained
from secateur.native.own_class import apply_to

Model._apply_to, Model._save_pretrained = apply_to, save_pretrained
