"""The guard as Claude Code hooks. Each hook is a new process, so the session is kept on disk between them."""
