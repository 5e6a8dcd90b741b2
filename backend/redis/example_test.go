package redis_test

import (
	"context"
	"fmt"
	"log"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/redis"
)

// This needs Redis on localhost.
func ExampleNew() {
	client := goredis.NewClient(&goredis.Options{Addr: "localhost:6379", ContextTimeoutEnabled: true})
	defer client.Close()
	store := redis.New(client, redis.Options{})
	defer store.Close()

	guard, err := dedup.New(store)
	if err != nil {
		log.Print(err)
		return
	}
	defer guard.Close()
	fmt.Println(guard.Ping(context.Background()))
}
