import signal

from commands import free_port

from surefoot.train import runtime

runtime.join(runtime.Cluster(f"127.0.0.1:{free_port()}", 1, 0))
signal.raise_signal(signal.SIGTERM)
