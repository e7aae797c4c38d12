"""torchmetrics through `predict`, for metrics such as AUC that are no mean over samples.

instep run -w 2 examples/ranking_metrics.py      (needs torchmetrics and scikit-learn)
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

import instep


def loss_fn(model, batch):
    features, labels = batch
    return F.binary_cross_entropy_with_logits(model(features)[:, 0], labels.float())


def scores_and_labels(model, batch):
    features, labels = batch
    return model(features)[:, 0].sigmoid(), labels


def main():
    world = instep.init(seed=0)
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    train_set, test_set = random_split(TensorDataset(features.float().log1p(), labels), [400, 169])
    model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 1)).to(world.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = instep.Loader(train_set, global_batch=48, micro_batch=16, shuffle=True)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader)

    for epoch in trainer.epochs(10):
        for batch in epoch:
            trainer.step(batch)

    # Every worker gets all outputs. A Metric object would gather them a second time, unless it is
    # made with sync_on_compute=False; the functions never do.
    scores, labels = trainer.predict(scores_and_labels, instep.Loader(test_set, global_batch=64))
    auc, precision = binary_auroc(scores, labels), binary_average_precision(scores, labels)
    world.print(f"AUC {auc:.4f} and average precision {precision:.4f} of {len(labels)} samples")
    return auc.item(), scores, labels


if __name__ == "__main__":
    main()
