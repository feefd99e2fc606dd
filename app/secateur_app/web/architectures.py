"""The names that the Architecture field offers. The catalog needs torch, so a test ties the two."""

BUILT_IN = (
    *(f"cifar_resnet{depth}" for depth in (20, 32, 44, 56, 110)),
    *("convnet", "erfnet", "mobilenet_v1", "small_resnet18_bn_ap"),
    *(
        name + norm
        for name in ("lenet", "mlp", "small_alexnet", "small_resnet18", "small_vgg11")
        for norm in ("", "_bn")
    ),
)
PUBLISHED = (
    *(f"torchvision:resnet{depth}" for depth in (18, 34, 50, 101)),
    "torchvision:mobilenet_v2",
    "torchvision:mobilenet_v3_large",
    "torchvision:efficientnet_b0",
    "torchvision:convnext_tiny",
    "torchvision:densenet121",
    "torchvision:vgg16",
    "torchvision:vit_b_16",
    "torchvision:deeplabv3_resnet50",
    "timm:resnet18",
    "timm:resnet50",
    "timm:efficientnet_b0",
    "timm:mobilenetv3_large_100",
    "timm:convnext_tiny",
    "timm:deit_small_patch16_224",
    "timm:vit_base_patch16_224",
    "timm:swin_tiny_patch4_window7_224",
)
"""A few of the many that may be typed."""
