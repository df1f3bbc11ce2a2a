"""The model architectures, a file each. A network holds weights and records ops; it has no sequence."""
