"""The event file that TensorBoard reads, written without importing TensorBoard or protobuf."""
