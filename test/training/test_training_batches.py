"""Batch sampling, correspondences and the loss, on inputs whose expected results are known."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="training needs the torch extra")

from torch.nn import functional  # noqa: E402

from denseloop_ros.training import view_pairs  # noqa: E402
from denseloop_ros.training.dataset import SceneBatch, SceneDataset  # noqa: E402
from denseloop_ros.training.geometric import sample_at_positions  # noqa: E402
from denseloop_ros.training.losses import compute_contrastive_loss  # noqa: E402
from denseloop_ros.training.muon import Muon  # noqa: E402

MIRROR_MARKER = 255


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def create_labeled_images(labels):
    """Return 1×2 images of a label and `MIRROR_MARKER`."""
    pixels = [[label, MIRROR_MARKER] for label in labels]
    return torch.tensor(pixels, dtype=torch.uint8).view(-1, 1, 1, 2)


def decode_images(images):
    """Return each image's label, and whether the image is mirrored."""
    return images.flatten(1).amin(dim=1).long(), images[:, 0, 0, 0] == MIRROR_MARKER


def compute_label_features(images):
    """A mock teacher: features are similar if labels are, and the last channel marks a mirror."""
    labels, is_mirrored = decode_images(images)
    angles = labels / 100
    return torch.stack([angles.cos(), angles.sin(), is_mirrored / 100], dim=1)[..., None, None]


def test_sample_batch_uses_mirror_images_as_negatives():
    batch = SceneDataset(create_labeled_images(range(200))).sample_batch(128)
    labels, is_mirrored = decode_images(batch.images[:128])
    is_same_label, is_flipped = labels[:, None] == labels, is_mirrored[:, None] != is_mirrored
    assert (is_same_label & is_flipped).any(dim=1).float().mean() > 0.2
    assert torch.equal(batch.is_negative, ~is_same_label | is_flipped)
    assert torch.equal(*batch.images.chunk(2))


def test_sample_batch_pairs_different_images_of_one_aligned_scene():
    scenes = [create_labeled_images(range(start, start + 10)) for start in (100, 110)]
    batch = SceneDataset(create_labeled_images(range(100)), scenes).sample_batch(128)
    labels, is_mirrored = decode_images(batch.images)
    first, second = labels.chunk(2)
    assert torch.equal(first // 10, second // 10) and torch.equal(*is_mirrored.chunk(2))
    assert (first != second).any() and (first[first != second] >= 100).all()


def test_sample_batch_groups_similar_scenes_but_ignores_near_duplicates():
    teacher = SimpleNamespace(compute_features=compute_label_features)
    batch = SceneDataset(create_labeled_images(range(250)), teacher=teacher).sample_batch(64)
    labels, is_mirrored = decode_images(batch.images[:64])
    groups = labels.view(-1, 4)
    offsets = (groups[:, 2:] - groups[:, :1]).abs()
    assert offsets.min() > 6 and offsets.max() <= 60
    is_duplicate = ((labels[:, None] - labels).abs() < 6) & (is_mirrored[:, None] == is_mirrored)
    assert not batch.is_negative[is_duplicate].any()
    assert torch.equal(batch.teacher_features, compute_label_features(batch.images))


def test_create_view_pairs_matches_the_same_source_positions(monkeypatch):
    monkeypatch.setattr(view_pairs, "augment_appearance", lambda _, views: views)
    monkeypatch.setattr(view_pairs, "normalize_exposure", lambda views: views)
    images = functional.interpolate(torch.rand(4, 1, 6, 8), (224, 288), mode="bilinear")
    images = images.repeat(2, 1, 1, 1)
    is_negative = ~torch.eye(4, dtype=torch.bool)
    pairs = view_pairs.create_view_pairs(SceneBatch((255 * images).byte(), is_negative, images))

    at_keypoints = sample_at_positions(pairs.views, pairs.keypoint_positions.mT[..., None])
    at_cells = functional.avg_pool2d(pairs.views, 16).flatten(1)
    for values, matches in ((at_keypoints.flatten(1), pairs.keypoints), (at_cells, pairs.cells)):
        first, second = values.chunk(2)
        errors = (first[:, :, None] - second[:, None]).abs()
        assert matches.is_positive.sum() > 100
        assert errors[matches.is_positive].mean() < 0.3 * errors[matches.is_negative].mean()
    assert (pairs.teacher_targets[..., 0] - at_cells)[pairs.is_cell_visible].abs().mean() < 0.03


def test_contrastive_loss_equals_symmetric_cross_entropy():
    descriptors = functional.normalize(torch.randn(6, 5, 16), dim=2)
    is_positive = torch.eye(5, dtype=torch.bool).expand(3, 5, 5)
    matches = view_pairs.Correspondences(is_positive, ~is_positive)
    actual = compute_contrastive_loss(descriptors, matches, ~torch.eye(3, dtype=torch.bool), 0.1)
    first, second = descriptors.flatten(0, 1).chunk(2)
    logits, labels = first @ second.T / 0.1, torch.arange(15)
    expected = sum(functional.cross_entropy(each, labels) for each in (logits, logits.T)) / 2
    assert actual == pytest.approx(expected.item(), rel=1e-3)


def test_muon_descends_along_orthogonalized_gradients_of_different_widths():
    kernels = [torch.zeros(8, 16, size, size, requires_grad=True) for size in (1, 3)]
    for kernel in kernels:
        kernel.grad = torch.randn_like(kernel) * torch.logspace(0, -1, 8).view(8, 1, 1, 1)
    Muon(kernels, torch.tensor(1.0)).step()
    for kernel in kernels:
        singular_values = torch.linalg.svdvals(kernel.flatten(1))
        assert singular_values.max() < 2 * singular_values.min()
        assert kernel.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.3)
        assert (kernel * kernel.grad).sum() < 0
