package backend_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
)

func init() {
	backend.Register("mystore", func(_ context.Context, u *backend.URL) (backend.Store, error) {
		addrs, err := u.Addrs(4000)
		if err != nil {
			return nil, err
		}
		fmt.Println("connecting to", addrs, "with a pool of", u.Params["pool_size"])
		return memory.New(memory.Options{}), nil
	}, "pool_size")
}

func ExampleRegister() {
	store, err := backend.Open(context.Background(), "mystore://a,b:4001?pool_size=8")
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	// Output: connecting to [a:4000 b:4001] with a pool of 8
}
