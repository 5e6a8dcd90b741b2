package deduphttp

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

// A delivery is one event at one endpoint. Several endpoints may get the same event, and each must handle it.
// How their keys are made is part of the stored format.
//
// An event's shortest key has only its source and id, and belongs to the endpoint that gets the event first. Any other endpoint
// adds its path to the key, and then its host if that key is taken too. A state of [dedup.Guard.Transition] names a key's owner.
// The endpoint cannot simply be in every key: events are stored without one, and a delivery to an IP address has no host.
type delivery struct {
	source, id string
	path, host string // host is empty if it counts as any

	isReportOnly bool // so the owners and records are those under the keys of [reportKey]
}

// key returns the key under which the event is handled at this endpoint. Each key that it tries takes one round trip,
// and another if that key has no owner yet.
func (d delivery) key(ctx context.Context, g *dedup.Guard, retention time.Duration) (string, error) {
	for _, shorter := range [][]string{{d.source, d.id}, {d.source, d.id, d.path}} {
		key := prefixedKey("webhook", shorter)
		isOwner, err := d.claimOwnership(ctx, g, key, prefixedKey("webhook-owner", shorter), retention)
		if err != nil {
			return "", err
		}
		if isOwner {
			return key, nil
		}
	}
	return d.longestKey(), nil
}

func (d delivery) longestKey() string { return dedup.Key("webhook", d.source, d.id, d.path, d.host) }

func prefixedKey(prefix string, parts []string) string {
	return dedup.Key(append([]string{prefix}, parts...)...)
}

// claimOwnership makes this endpoint the owner of key, unless key has an owner. A key that has a record and
// no owner becomes that of every endpoint. It reports whether key is this endpoint's to use.
func (d delivery) claimOwnership(ctx context.Context, g *dedup.Guard, key, ownerKey string, retention time.Duration) (bool, error) {
	if d.isReportOnly {
		key = reportKey(key)
		ownerKey = reportKey(ownerKey)
	}
	// Deliveries come for up to one retention, and the record of the last one must not outlive its owner.
	lasts := dedup.Retention(min(2*retention, call.MaxDuration))
	err := g.Transition(ctx, ownerKey, "", d.endpoint(), lasts, call.NewOwnerOf(key))
	if taken, ok := errors.AsType[*dedup.StateError](err); ok {
		return d.isAt(taken.Current), nil
	}
	if err != nil && !errors.Is(err, dedup.ErrDuplicate) {
		return false, err
	}
	return true, nil
}

// endpoint names this endpoint as an owner. It has hashes, since a path may hold a secret.
func (d delivery) endpoint() string { return hashOfName(d.path) + "@" + hashOfName(d.host) }

// isAt reports whether the delivery has come to the endpoint that owner names.
func (d delivery) isAt(owner string) bool {
	if owner == call.AnyOwner {
		return true
	}
	path, host, _ := strings.Cut(owner, "@")
	return path == hashOfName(d.path) && (host == "" || d.host == "" || host == hashOfName(d.host))
}

// hashOfName is empty for an empty name.
func hashOfName(name string) string {
	if name == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(name))
	return hex.EncodeToString(sum[:16])
}
