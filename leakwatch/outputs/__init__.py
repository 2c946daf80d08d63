"""From a report to TensorBoard, JSON, the console and HTML."""
