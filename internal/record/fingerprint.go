package record

import (
	"cmp"
	"crypto/sha256"
)

const hashSize = 16

// noContent stands for the hash of the content in a fingerprint that has only a host.
var noContent = Fingerprint(make([]byte, hashSize))

// A Fingerprint says which request a record belongs to. It is empty, or a hash of the
// request's content, or that hash followed by a hash of the host that was asked.
type Fingerprint string

// FingerprintOf returns the fingerprint of b, which is empty if b is.
func FingerprintOf(b []byte) Fingerprint {
	if len(b) == 0 {
		return ""
	}
	sum := sha256.Sum256(b)
	return Fingerprint(sum[:hashSize])
}

// At returns f for a request to the host with that fingerprint, which may be empty.
func (f Fingerprint) At(host Fingerprint) Fingerprint {
	if host == "" {
		return f
	}
	return cmp.Or(f, noContent) + host
}

// Content returns f without its host.
func (f Fingerprint) Content() Fingerprint {
	if !f.hasHost() {
		return f
	}
	if f[:hashSize] == noContent {
		return ""
	}
	return f[:hashSize]
}

// Matches reports whether two fingerprints are those of one request. One without a host matches at any host.
func (f Fingerprint) Matches(other Fingerprint) bool {
	if f.hasHost() && other.hasHost() {
		return f == other
	}
	return f.Content() == other.Content()
}

func (f Fingerprint) hasHost() bool { return len(f) == 2*hashSize }

func (f Fingerprint) isValid() bool { return f == "" || len(f) == hashSize || f.hasHost() }
