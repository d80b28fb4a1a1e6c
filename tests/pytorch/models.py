"""A small model, and the gradients that one process gets from every rank's batch."""

import copy

import torch
from torch import nn


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6))


def batch_of(rank, step=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, rank, step=0):
    return model(batch_of(rank, step)).square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def mean_gradients(model, ranks, step=0):
    model = copy.deepcopy(model)
    model.zero_grad()
    (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
    return gradients(model)


def train(model, optimizer, ranks, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trained_alone(size=3):
    model = make_model()
    train(model, sgd(model), range(size))
    return model.state_dict()
