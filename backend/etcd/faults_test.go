package etcd_test

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testserver"
)

func TestLostReplies(t *testing.T) {
	t.Parallel()
	storetest.LostReplies(t, testserver.StartEtcd(t, 1, testserver.Options{}).Hosts(), func(t *testing.T, addr string) backend.Store {
		return storetest.OpenStore(t, "etcd://"+addr)
	})
}

// With a user, because a restart also voids the client's token.
func TestOutages(t *testing.T) {
	t.Parallel()
	server := testserver.StartEtcd(t, 1, testserver.Options{Config: []string{"--bcrypt-cost=4"}}).Servers[0]
	requireUser(t, connect(t, clientv3.Config{Endpoints: []string{server.Addr}}), "dedup:")
	storetest.Outages(t, server, storetest.OpenStore(t, "etcd://app:p%40ss@"+server.Addr))
}

func TestNoQuorum(t *testing.T) {
	cluster := testserver.StartEtcd(t, 3, testserver.Options{})
	storetest.NoQuorum(t, cluster, "etcd://"+cluster.Hosts())
}
