"""What the readers of files and of spans share: other programs' loosely typed JSON, and providers' messages."""
