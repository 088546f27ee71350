"""A trainer pushes its weights into a running server, in two PyTorch programs that are started separately.

The server registers its model's own parameters once. Each update then goes straight into them, and the
server's stream waits for the signals. Its answer to a probe tells the trainer that it may push again.

    python weights.py serve 127.0.0.1:7000 &
    python weights.py train 127.0.0.1:7000
"""

import argparse

import torch

import streamwire as sw

WIDTH, UPDATES = 1024, 5


def make_model(comm: sw.Comm) -> tuple[torch.nn.Module, torch.Tensor]:
    """Return a model with weights of its own, and an input that is the same in both programs."""
    device = torch.device("cpu" if comm.device is None else comm.device)
    torch.manual_seed(comm.rank)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 8))
    return model.to(device), torch.linspace(-1, 1, WIDTH, device=device)


@torch.no_grad()
def serve(comm: sw.Comm) -> None:
    (model, probe), trainer = make_model(comm), comm.channel(1)
    regions = {name: comm.register(weight, permission="w") for name, weight in model.named_parameters()}
    trainer.send({name: region.key for name, region in regions.items()})
    for _ in range(UPDATES):
        for region in regions.values():
            region.wait(peer=1)
        trainer.send(model(probe))
    comm.barrier()
    for region in regions.values():
        region.close()


def train(comm: sw.Comm) -> None:
    (model, probe), server = make_model(comm), comm.channel(0)
    remotes = {name: comm.attach(key) for name, key in server.recv().items()}
    for update in range(UPDATES):
        model.zero_grad()
        (model(probe) - 1).square().mean().backward()
        with torch.no_grad():
            for name, weight in model.named_parameters():
                assert weight.grad is not None
                weight.sub_(weight.grad, alpha=0.003)
                remotes[name].put(weight, signal=0)
            own = model(probe)
            torch.testing.assert_close(server.recv(), own)
        print(f"update {update} on {probe.device}: the server gives the same answer")
    for remote in remotes.values():
        remote.close()
    comm.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["serve", "train"])
    parser.add_argument("address", help="HOST:PORT, where a server's port may be 0")
    arguments = parser.parse_args()
    if arguments.role == "train":
        with sw.connect(arguments.address) as comm:
            return train(comm)
    with sw.listen(arguments.address) as listener:
        print(f"listening on {listener.address}", flush=True)
        with listener.accept() as comm:
            serve(comm)


if __name__ == "__main__":
    main()
