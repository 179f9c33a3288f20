/* What libmlx5 has for Data Direct. */
#include "stand_in.h"

static FILE *open_path(struct ibv_device *device) {
    char name[IBV_SYSFS_PATH_MAX + 16];
    sprintf(name, "%s/data_direct", device->ibdev_path);
    return fopen(name, "re");
}

/* Not for all that are called so, or NCCL would take its GDAKI, which needs a real NIC. */
bool mlx5dv_is_supported(struct ibv_device *device) {
    FILE *file = open_path(device);
    return file && !fclose(file);
}

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t room) {
    FILE *file = open_path(context->device);
    RULE(file && fgets(path, room, file));
    path[strcspn(path, "\n")] = 0;
    return fclose(file);
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access, int flags) {
    if (flags == 1) TRACE("through Data Direct: ");
    return ibv_reg_dmabuf_mr(pd, offset, len, iova, fd, access);
}
