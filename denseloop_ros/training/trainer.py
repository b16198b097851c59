"""Optimizes the network one step at a time, and saves and restores its state."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from denseloop_ros.training import vlad
from denseloop_ros.training.config import OptimizerName, TrainingConfig
from denseloop_ros.training.cuda_graph import CudaGraphFunction
from denseloop_ros.training.dataset import SceneDataset
from denseloop_ros.training.descriptor_network import DESCRIPTOR_BITS, Weights, root_normalize
from denseloop_ros.training.muon import Muon
from denseloop_ros.training.objective import Objective
from denseloop_ros.training.view_pairs import ViewPairs, create_view_pairs

_HEAD_LEARNING_RATE = 1e-3
_WARM_UP_FRACTION = 0.04
_CENTROID_UPDATE_RATE = 0.05
_KMEANS_ITERATIONS = 15
_CALIBRATION_VIEW_COUNT = 512  # For the centroids, a new cell head and the validation loss.


class Trainer:
    """The same config, weights and dataset give the same steps, also after `load_state`."""

    def __init__(self, config: TrainingConfig, weights: Weights, dataset: SceneDataset) -> None:
        self.step = 0
        self._config, self._dataset = config, dataset
        is_cuda = dataset.device.type == "cuda"
        if is_cuda:
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")
        torch.manual_seed(0)
        self._objective = Objective(config, weights, dataset.teacher_channels)
        self._objective.to(dataset.device, memory_format=torch.channels_last)  # type: ignore
        self._network = self._objective.network
        if "centres" not in weights:
            self._initialize_heads()
        # The rates are tensors, so that a CUDA graph reads their current values.
        self._trunk_rate = torch.zeros((), device=dataset.device)
        self._head_rate = torch.zeros((), device=dataset.device)
        self._optimizers = self._create_optimizers()
        self._create_pairs: Callable = create_view_pairs
        self._compute_losses: Callable = self._objective
        self._run_step: Callable[[], Tensor] = self._optimize_batch
        if config.compile_step and is_cuda:
            self._create_pairs = torch.compile(create_view_pairs, dynamic=False)
            self._compute_losses = torch.compile(self._objective, dynamic=False)
            self._run_step = CudaGraphFunction(self._optimize_batch)

    def run_step(self, progress: float) -> float:
        """Take one step at `progress` (0 to 1) of the schedule, and return its contrastive loss."""
        self.step += 1
        torch.manual_seed(self.step)
        factor = min(progress / _WARM_UP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        self._trunk_rate.fill_(factor * self._config.learning_rate)
        self._head_rate.fill_(factor * _HEAD_LEARNING_RATE)
        if not self._network.training:
            self._network.train()
        return self._run_step().item()

    @torch.no_grad()
    def compute_validation_loss(self, dataset: SceneDataset) -> float:
        """Return the contrastive loss on `dataset`, with the same views at every call."""
        torch.manual_seed(0)
        self._network.eval()
        batches = self._sample_pairs(dataset, _CALIBRATION_VIEW_COUNT // 2)
        return torch.stack([self._objective(pairs)[1] for pairs in batches]).mean().item()

    def export_weights(self) -> dict[str, Tensor]:
        """Return the tensors that the detector loads: float16, except for the batch norms."""
        centroids = self._fit_centroids(self._sample_features())
        return {
            name: (tensor if "norm" in name else tensor.half()).cpu().contiguous()
            for name, tensor in (self._network.state_dict() | {"centres": centroids}).items()
            if tensor.ndim
        }

    def get_state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._objective.state_dict().items()}
        for prefix, parameter_state in self._get_optimizer_states():
            state |= {prefix + name: tensor for name, tensor in parameter_state.items()}
        state["step"] = torch.tensor(self.step)
        return {name: tensor.cpu().contiguous() for name, tensor in state.items()}

    def load_state(self, state: Weights) -> None:
        """Restore the result of `get_state`, before the first step."""
        # A step at a learning rate of 0 allocates the optimizers' state in the right layout.
        self.run_step(0)
        self.step = int(state["step"])
        for name, tensor in self._objective.state_dict().items():
            tensor.copy_(state[f"model/{name}"])
        for prefix, parameter_state in self._get_optimizer_states():
            for name, tensor in parameter_state.items():
                tensor.copy_(state[prefix + name])

    def _optimize_batch(self) -> Tensor:
        pairs = self._create_pairs(self._dataset.sample_batch(self._config.batch_size))
        total_loss, contrastive_loss, weighted_cells = self._compute_losses(pairs)
        self._objective.zero_grad()
        total_loss.backward()
        for optimizer in self._optimizers:
            optimizer.step()
        centroids = self._objective.centroids
        centroids.copy_(vlad.update_centroids(weighted_cells, centroids, _CENTROID_UPDATE_RATE))
        return contrastive_loss

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        trunk: list[Tensor] = []
        heads: list[Tensor] = []
        muon_kernels: list[Tensor] = []
        uses_muon = self._config.optimizer == OptimizerName.MUON
        for name, parameter in self._objective.named_parameters():
            if name.startswith("network.features"):
                is_hidden_kernel = parameter.ndim == 4 and "conv0" not in name
                (muon_kernels if uses_muon and is_hidden_kernel else trunk).append(parameter)
            elif parameter.requires_grad:
                heads.append(parameter)
        adam = torch.optim.Adam(
            [{"params": trunk, "lr": self._trunk_rate}, {"params": heads, "lr": self._head_rate}],
            betas=(0.9, 0.99),
            fused=True,
            capturable=self._trunk_rate.is_cuda,
        )
        return [adam, Muon(muon_kernels, self._trunk_rate)] if uses_muon else [adam]

    def _get_optimizer_states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yield each parameter's checkpoint key prefix and its optimizer state."""
        for name, parameter in self._objective.named_parameters():
            for optimizer in self._optimizers:
                yield f"optimizer/{name}/", optimizer.state.get(parameter, {})

    def _sample_pairs(self, dataset: SceneDataset, view_count: int) -> Iterator[ViewPairs]:
        for _ in range(math.ceil(view_count / 2 / self._config.batch_size)):
            yield create_view_pairs(dataset.sample_batch(self._config.batch_size))

    @torch.no_grad()
    def _sample_features(self) -> Tensor:
        """Return the last block's feature maps for random training views."""
        self._network.eval()
        batches = self._sample_pairs(self._dataset, _CALIBRATION_VIEW_COUNT)
        return torch.cat([self._network(pairs.views)[2] for pairs in batches])

    def _fit_centroids(self, feature_maps: Tensor) -> Tensor:
        cells, centroids = vlad.compute_weighted_cells(feature_maps), self._objective.centroids
        for _ in range(_KMEANS_ITERATIONS):
            centroids = vlad.update_centroids(cells, centroids)
        return centroids

    @torch.no_grad()
    def _initialize_heads(self) -> None:
        """For a pretrained trunk without heads: the cell head starts as a whitening PCA."""
        feature_maps = self._sample_features()
        cells = root_normalize(feature_maps).flatten(0, 1)
        variances, axes = torch.linalg.eigh(cells.T.cov())
        whitening = (axes / variances.clamp(min=1e-9).sqrt()).T[-DESCRIPTOR_BITS:] / 30
        self._network.head.weight.copy_(whitening)
        self._network.head.bias.copy_(-whitening @ cells.mean(dim=0))
        self._objective.centroids.copy_(self._fit_centroids(feature_maps))
