"""What runs beside the model: batch building, capture and sampling."""
