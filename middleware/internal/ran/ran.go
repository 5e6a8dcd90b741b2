// Package ran is how a server tells a client that a failure came from the handler, which may have had its effect.
package ran

// The names of the HTTP header and of the gRPC trailer.
const (
	Header  = "Dedup-Ran"
	Trailer = "dedup-ran"
)

// Their values.
const (
	// Once means that another try would run the handler from the start, so a client must not make one by itself.
	Once = "true"
	// Resumable means that another try goes on where this one stopped.
	Resumable = "resumable"
)
