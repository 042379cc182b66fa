"""What any daemon needs of its machine: folders, settings, processes and addresses."""
