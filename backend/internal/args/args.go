// Package args refuses store calls that are outside the contract, before they
// can do harm: to Redis, for one, a TTL of zero means for ever.
package args

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/dedup/dedup/backend"
)

const (
	maxKey      = 200
	punctuation = "_.:-"
)

// Check validates the arguments of a call that sets no TTL.
func Check(ctx context.Context, key string, values ...[]byte) error {
	if !validKey(key) {
		return fmt.Errorf("%w: a store key must match [A-Za-z0-9][A-Za-z0-9_.:-]{0,%d}", backend.ErrInvalid, maxKey-1)
	}
	for _, value := range values {
		if len(value) == 0 || len(value) > backend.MaxValue {
			return fmt.Errorf("%w: a value has %d bytes, and must have 1 to %d", backend.ErrInvalid, len(value), backend.MaxValue)
		}
	}
	return ctx.Err()
}

// CheckWrite validates the arguments of a call that sets a TTL.
func CheckWrite(ctx context.Context, key string, ttl time.Duration, values ...[]byte) error {
	if ttl <= 0 {
		return fmt.Errorf("%w: the TTL is %v, and must be positive", backend.ErrInvalid, ttl)
	}
	return Check(ctx, key, values...)
}

// inKey is a table because comparisons on a hashed key defeat branch prediction.
var inKey = func() (table [256]bool) {
	for _, c := range "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789" + punctuation {
		table[c] = true
	}
	return table
}()

func validKey(key string) bool {
	if key == "" || len(key) > maxKey || strings.IndexByte(punctuation, key[0]) >= 0 {
		return false
	}
	for i := range len(key) {
		if !inKey[key[i]] {
			return false
		}
	}
	return true
}
