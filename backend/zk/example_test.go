package zk_test

import (
	"context"
	"fmt"
	"log"
	"time"

	gozk "github.com/go-zookeeper/zk"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/zk"
)

// This needs ZooKeeper on localhost.
func ExampleNew() {
	conn, _, err := gozk.Connect([]string{"localhost:2181"}, 10*time.Second)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	store := zk.New(conn, zk.Options{Root: "/shop/dedup"})
	defer store.Close()

	guard, err := dedup.New(store)
	if err != nil {
		log.Print(err)
		return
	}
	defer guard.Close()
	fmt.Println(guard.Ping(context.Background()))
}
