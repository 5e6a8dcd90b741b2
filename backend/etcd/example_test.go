package etcd_test

import (
	"context"
	"fmt"
	"log"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/etcd"
)

// This needs etcd on localhost.
func ExampleNew() {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{"localhost:2379"}, DialKeepAliveTime: 10 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	store := etcd.New(client, etcd.Options{})
	defer store.Close()

	guard, err := dedup.New(store)
	if err != nil {
		log.Print(err)
		return
	}
	defer guard.Close()
	fmt.Println(guard.Ping(context.Background()))
}
