"""What a run leaves behind: the manifest, the report and the output folder, and reading them back."""
