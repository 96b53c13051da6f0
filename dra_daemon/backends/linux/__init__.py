"""What the Linux backends share: reading cgroups, /proc and /sys."""
