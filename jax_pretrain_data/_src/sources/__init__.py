"""The keys that the sources of a run share, and the attachments that those keys bring."""
