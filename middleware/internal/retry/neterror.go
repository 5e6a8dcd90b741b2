package retry

import (
	"compress/flate"
	"compress/gzip"
	"errors"
	"io"
	"net"
)

// OutcomeOfError is for an error of net/http's client. It returns Final for
// the caller's own mistakes, such as a wrong URL or an untrusted certificate.
func OutcomeOfError(err error, wasConnected bool) Outcome {
	if isPermanent(err) {
		return Final
	}
	if fault, ok := errors.AsType[net.Error](err); ok && fault.Timeout() {
		return Unavailable
	}
	// HTTP/2 has no types for the errors of a lost connection, so nearly any error after a connection counts as one.
	if wasConnected || errors.As(err, new(*net.OpError)) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return Disconnected
	}
	return Final
}

// isPermanent reports whether no retry would mend err, though it looks like the error of a lost connection.
func isPermanent(err error) bool {
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return lookup.IsNotFound
	}
	op, ok := errors.AsType[*net.OpError](err)
	isTLSAlert := ok && op.Op == "remote error"
	return isTLSAlert || errors.As(err, new(*net.AddrError)) ||
		errors.Is(err, gzip.ErrHeader) || errors.Is(err, gzip.ErrChecksum) || errors.As(err, new(flate.CorruptInputError))
}
