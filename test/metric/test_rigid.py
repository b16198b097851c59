import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from denseloop_ros.metric.rigid import (
    adjoint,
    compute_motion_norms,
    compute_quaternion,
    make_transform,
    make_transform_from_angles,
    make_transform_from_quaternion,
    transform_to_vector,
)

deterministic = settings(derandomize=True, deadline=None, max_examples=60)
vectors = st.tuples(*[st.floats(-4, 4) | st.sampled_from([0.0, np.pi])] * 3)


@deterministic
@given(vectors, vectors)
def test_pose_representations_round_trip(translation, rotation):
    pose = make_transform(translation, rotation)
    assert np.allclose(Rotation.from_quat(compute_quaternion(pose)).as_matrix(), pose[:3, :3])
    assert np.allclose(
        make_transform_from_quaternion(translation, -2 * compute_quaternion(pose)), pose
    )
    assert np.allclose(
        make_transform(transform_to_vector(pose)[:3], transform_to_vector(pose)[3:]), pose
    )
    assert np.allclose(
        compute_motion_norms(pose),
        np.linalg.norm(transform_to_vector(pose).reshape(2, 3), axis=1),
        atol=1e-6,
    )


@deterministic
@given(vectors)
def test_euler_angles_rotate_about_fixed_axes(angles):
    expected = Rotation.from_euler("xyz", angles).as_matrix()
    assert np.allclose(make_transform_from_angles((0, 0, 0), *angles)[:3, :3], expected)


@deterministic
@given(vectors, vectors, vectors, vectors)
def test_adjoint_maps_small_twist_across_transform(
    translation, rotation, translation_error, rotation_error
):
    pose, error = (
        make_transform(translation, rotation),
        np.array([*translation_error, *rotation_error]) * 1e-6,
    )
    conjugated = pose @ make_transform(error[:3], error[3:]) @ np.linalg.inv(pose)
    assert np.allclose(transform_to_vector(conjugated), adjoint(pose) @ error, atol=1e-9)


def test_quaternions_and_twists_match_scipy_at_any_angle():
    rng = np.random.default_rng(0)
    axes = np.vstack([np.eye(3), -np.eye(3), Rotation.random(50, 0).apply([1, 0, 0])])
    for angle in (0, 1e-12, 1e-6, 1, 3, np.pi - 1e-9):
        rotations, poses = Rotation.from_rotvec(angle * axes), np.tile(np.eye(4), (len(axes), 1, 1))
        poses[:, :3, :3], poses[:, :3, 3] = rotations.as_matrix(), rng.normal(size=(len(axes), 3))
        assert np.allclose(compute_quaternion(poses), rotations.as_quat(), 0, 1e-12)
        assert np.allclose(
            transform_to_vector(poses), np.hstack([poses[:, :3, 3], angle * axes]), 1e-9, 1e-14
        )
        assert np.allclose(transform_to_vector(poses[7]), transform_to_vector(poses)[7], 0, 1e-12)
