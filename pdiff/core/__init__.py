"""Components, their registry and the interfaces that they implement."""
