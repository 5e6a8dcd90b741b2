package zk_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testserver"
)

// ZooKeeper 3.8.0 gets into these states by itself, in rare runs of the fault suite.
func TestDivergedFollowerIsNotBelieved(t *testing.T) {
	t.Parallel()
	ctx, cluster := t.Context(), testserver.StartZooKeeper(t, 3, testserver.Options{Network: testserver.NewNetwork(t, 0)})
	leader := cluster.Leaders()[0]
	follower := cluster.Servers[slices.IndexFunc(cluster.Servers, func(s *testserver.Server) bool { return s != leader })]
	sound, damaged := storetest.OpenStore(t, "zk://"+leader.Addr), storetest.OpenStore(t, "zk://"+follower.Addr)

	old, newer := []byte("old"), []byte("new")
	must(t, errOf(sound.Create(ctx, "outdated-key", old, time.Hour)))
	must(t, errOf(sound.Create(ctx, "deleted-key", old, time.Hour)))
	must(t, errOf(damaged.Get(ctx, "deleted-key")))
	follower.Mishear("-key", "-kez")
	must(t, errOf(sound.Create(ctx, "missing-key", old, time.Hour)))
	must(t, errOf(sound.Swap(ctx, "outdated-key", old, newer, time.Hour)))
	must(t, errOf(sound.Delete(ctx, "deleted-key", old)))

	for key, want := range map[string]string{"missing-key": "old", "outdated-key": "new", "deleted-key": ""} {
		if current, err := damaged.Get(ctx, key); err == nil || !strings.Contains(err.Error(), follower.Addr+" disagrees with its leader") {
			t.Errorf("on the follower alone, Get(%s) = %q, %v", key, current, err)
		}
		// The client picks its first server at random.
		for moved := false; !moved && !t.Failed(); {
			store := storetest.OpenStore(t, "zk://"+follower.Addr+","+leader.Addr)
			testserver.Eventually(t, "a move to the other server", func() error {
				current, err := store.Get(ctx, key)
				if moved = moved || err != nil; err == nil && string(current) != want {
					t.Errorf("Get(%s) = %q", key, current)
				}
				return err
			})
		}
	}
}
