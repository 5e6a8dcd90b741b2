//go:build unix

package sqlite_test

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"testing"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestAMoveKeepsOutBothNeighbours(t *testing.T) {
	redis := func(t testing.TB) string { return "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr }
	file := func(t testing.TB) string { return storetest.SQLiteAt(t.TempDir() + "/ann@corp/100% a&b?.db") }
	for name, stores := range map[string][2]func(testing.TB) string{
		"to another file": {file, file}, "to Redis": {file, redis}, "from Redis": {redis, file},
	} {
		t.Run(name, func(t *testing.T) {
			from, to := stores[0](t)+lasting, stores[1](t)+lasting
			escaped := strings.ReplaceAll(url.QueryEscape(from), "+", "%20")
			before, moving, after := storetest.Open(t, from), storetest.Open(t, to+"&previous="+escaped), storetest.Open(t, to)
			wantWinner(t, "old", before, moving)
			wantWinner(t, "both", moving, before, after)
			wantWinner(t, "new", after, moving)
		})
	}
}

// wantWinner has the first Guard take a lock and run work, and the others find that.
func wantWinner(t *testing.T, key string, guards ...*dedup.Guard) {
	t.Helper()
	for i, g := range guards {
		_, lockErr := g.Acquire(t.Context(), key)
		result, err := dedup.Do(t.Context(), g, key, func(context.Context) (int, error) { return i + 1, nil })
		isRight := i == 0 && lockErr == nil || i > 0 && errors.Is(lockErr, dedup.ErrDuplicate)
		if !isRight || err != nil || result.Value != 1 {
			t.Errorf("on %q, Guard %d got %v, and %+v, %v", key, i, lockErr, result, err)
		}
	}
}
