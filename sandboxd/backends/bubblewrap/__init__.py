"""The Linux back end. `backend.Bubblewrap.launch` lists its steps in order."""
