"""`denseloop fetch`: download ImageNet's weights for later offline use."""

import typer


def download_weights() -> None:
    """Download ImageNet's weights, for the `imagenet` and `paper` presets and their maps."""
    from denseloop_ros.features.weights import fetch_weights

    typer.echo(f"The weights are ready: {fetch_weights()}")
