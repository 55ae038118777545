"""The operations behind the layers, on SparseTensors."""
