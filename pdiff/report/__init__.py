"""The HTML report: `report.html`, and the folder of previews and timelines beside it."""
