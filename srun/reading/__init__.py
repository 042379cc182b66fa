"""From a target and a selection to events. logs, the API, why and the dashboard all read through this."""
