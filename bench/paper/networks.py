"""The networks of the paper's section 4.2.1, and DINOv2 as today's reference."""

# ruff: noqa: E501
# Title: timm's name, then the layers tried. As in the paper, a network is scored by its best.
NETWORKS = {
    "DenseNet-121": "densenet121.tv_in1k features.transition2.norm features.transition3.norm features.norm5",
    "ResNet-50": "resnet50.a1_in1k layer2 layer3 layer4",
    "Inception v3": "inception_v3.tv_in1k Mixed_5d Mixed_6e Mixed_7c",
    "DINOv2-small": "vit_small_patch14_dinov2.lvd142m blocks.5 blocks.8 norm",
    "VGG-16": "vgg16.tv_in1k features.23 features.29 features.30",
    "Xception": "legacy_xception.tf_in1k block7 block11 act4",
    "DPN-68": "dpn68.mx_in1k features.conv4_1.c1x1_a.bn features.conv5_1.c1x1_a.bn features.conv5_bn_ac",
    "SENet-154": "legacy_senet154.in1k layer2 layer3 layer4",
    "ResNeXt-50": "resnext50_32x4d.tv_in1k layer2 layer3 layer4",
    "NASNet-A": "nasnetalarge.tf_in1k cell_5 cell_11 act",
    "SqueezeNet": "torchvision/squeezenet1_1 features.7 features.10 features.12",
    "Inception v4": "inception_v4.tf_in1k features.9 features.17 features.21",
    "Inception-ResNet v2": "inception_resnet_v2.tf_in1k repeat repeat_1 conv2d_7b",
}  # fmt: skip

DENSENET, PAPER_LAYER = "DenseNet-121", "features.norm5"  # With its ReLU: the paper's relu5_blk.
