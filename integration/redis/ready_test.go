package redis_test

import (
	"errors"
	"testing"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestReadyTellsOfAFullServer(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string]testserver.Options{
		"that evicts nothing": {Config: []string{aclUser}},
		"that evicts":         evicting(aclUser + aclForEviction),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, opts)
			url := "redis://app:app-secret@" + server.Addr
			storefaults.StaysReady(t, url)
			if left := server.Do("keys", "dedup:p:*").([]any); len(left) > 0 {
				t.Errorf("the probes have left %v", left)
			}

			server.Do("config", "set", "maxmemory", 1)
			g := storetest.Open(t, url) // A process must still start, to serve replays.
			storetest.Must(t, g.Ping(t.Context()))
			storefaults.IsNotReady(t, g, "store is full")
			server.Do("config", "set", "maxmemory", "32mb")
			storetest.Must(t, g.Ready(t.Context()))
		})
	}
}

func TestReadyTellsOfAnyFullPrimaryOfACluster(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	g := storetest.Open(t, "redis+cluster://"+cluster.Hosts())
	for _, node := range cluster.Nodes {
		storefaults.BecomesReady(t, g)
		node.Do("config", "set", "maxmemory", 1)
		for range 20 {
			if err := g.Ready(t.Context()); !errors.Is(err, backend.ErrFull) {
				t.Fatalf("with %s full, Ready = %v", node.Addr, err)
			}
		}
		node.Do("config", "set", "maxmemory", 0)
	}
	for _, node := range cluster.Nodes {
		if left := node.Do("keys", "dedup:p:*").([]any); len(left) > 0 {
			t.Errorf("the probes have left %v on %s", left, node.Addr)
		}
	}
}

func TestReadyTellsOfAMissingReplica(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	url := "redis://" + primary.Addr + "?timeout=2s"
	byDefault, strict := storetest.Open(t, url), storetest.Open(t, url+"&min_replicas=1")
	storefaults.BecomesReady(t, byDefault)
	replica.Freeze()
	storefaults.IsNotReady(t, byDefault, "min_replicas")
	storefaults.IsNotReady(t, strict, "min_replicas")
	replica.Thaw()
	storefaults.BecomesReady(t, byDefault)
	storefaults.BecomesReady(t, strict)
}

func TestReadyTellsOfAPolicyThatEvictsAnyKey(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	g := storetest.Open(t, "redis://"+server.Addr+"?timeout=1s")
	server.Do("config", "set", "maxmemory-policy", "allkeys-lru")
	testserver.Eventually(t, "the store to notice the policy", func() error {
		if g.Ready(t.Context()) == nil {
			return errors.New("it is still ready")
		}
		return nil
	})
	storefaults.IsNotReady(t, g, "set maxmemory-policy")
}
