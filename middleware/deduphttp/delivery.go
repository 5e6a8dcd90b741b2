package deduphttp

import (
	"context"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
)

// Everything here is part of the stored format.

// A delivery is one event at one endpoint. Several endpoints may get the same event, and each must handle it.
//
// An event's plain key has only its source and id, and belongs to the endpoint that gets the event first. Any other
// adds its path to the key, and then its host if that is taken too. A state of [dedup.Guard.Transition] says whose a key is.
// The endpoint cannot simply be in every key: stored events have none, and a delivery to an IP address has no host.
type delivery struct {
	source, id string
	path, host string // host is empty if it counts as any
}

// everyEndpoint owns a key whose record was stored with no word of its endpoint.
const everyEndpoint = "*"

// key returns the key under which the event is handled at this endpoint.
func (d delivery) key(ctx context.Context, g *dedup.Guard, retention time.Duration) (string, error) {
	full := dedup.Key("webhook", d.source, d.id, d.path, d.host)
	if len(full) > dedup.MaxKey-len("-owner") {
		return "", problemf(ProblemInvalidKey, "The event's id, source, host and path are over the limit of %d bytes.", dedup.MaxKey)
	}
	// Deliveries come for up to one retention, and the record of the last must not outlive its owner.
	lasts := dedup.Retention(min(2*retention, call.MaxDuration))

	for _, parts := range [][]string{{d.source, d.id}, {d.source, d.id, d.path}} {
		key := dedup.Key(append([]string{"webhook"}, parts...)...)
		// An owner is stored before the record, so a record that turns out to have none is older than owners.
		status, err := g.Inspect(ctx, key)
		if err != nil {
			return "", err
		}
		owner := d.endpoint()
		if status != dedup.StatusAbsent {
			owner = everyEndpoint
		}
		err = g.Transition(ctx, dedup.Key(append([]string{"webhook-owner"}, parts...)...), "", owner, lasts)
		if taken, ok := errors.AsType[*dedup.StateError](err); ok {
			owner = taken.Current
		} else if err != nil && !errors.Is(err, dedup.ErrDuplicate) {
			return "", err
		}
		if d.isAt(owner) {
			return key, nil
		}
	}
	return full, nil
}

// endpoint has hashes, since a path may hold a secret.
func (d delivery) endpoint() string { return hashOfName(d.path) + "@" + hashOfName(d.host) }

func (d delivery) isAt(owner string) bool {
	if owner == everyEndpoint {
		return true
	}
	path, host, _ := strings.Cut(owner, "@")
	return path == hashOfName(d.path) && (host == "" || d.host == "" || host == hashOfName(d.host))
}

// hashOfName is empty for an empty name.
func hashOfName(name string) string {
	return hex.EncodeToString([]byte(record.FingerprintOf([]byte(name))))
}
